"""The uploader: inspects a submitted model, quantizes it and stores it as an artifact."""
