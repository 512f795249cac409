# Each service's consumers, by stream: what KEDA scales it on. A test holds this equal to `topology.FEEDS`.
uploader:
  MODELYARD: [upload]
  MODELYARD_WORK: [upload-wake]
deployer:
  MODELYARD: [deploy]
  MODELYARD_WORK: [deploy-wake, restore-wake]
checker:
  MODELYARD: [check, profile, score]
  MODELYARD_WORK: [check-wake, profile-wake, score-wake]
reaper:
  MODELYARD: [reap, reap-failed, promote]
  MODELYARD_WORK: [reap-wake, promote-wake]
