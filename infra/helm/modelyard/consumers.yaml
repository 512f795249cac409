# Each service's consumers, by stream. KEDA scales the service on them. `make docs` writes this file.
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
  MODELYARD: [promote, reap, reap-failed]
  MODELYARD_WORK: [promote-wake, reap-wake]
evaluator:
  MODELYARD_WORK: [evaluate-wake, fidelity-wake]
