"""The one-machine stack: NATS, MinIO and every service as processes under one supervisor."""
