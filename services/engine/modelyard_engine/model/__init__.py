"""Loading a checkpoint onto a device."""
