"""What tests share: real servers, generated models and waiting on conditions."""
