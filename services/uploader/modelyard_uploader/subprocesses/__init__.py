"""Heavy work runs in children of a fork server, so that a cancel or a crash ends a child and not the service."""
