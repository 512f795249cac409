"""The judges that compare two replies, or score one."""
