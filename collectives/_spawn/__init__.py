"""`spawn`. Of its modules, `processes`, `keeper` and `environment` serve any command, and know no pickles."""
