"""The arm and the workcell, loaded from the user's files."""
