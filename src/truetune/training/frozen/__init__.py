"""The frozen model of a run: a reference or a teacher, which is loaded or has its values stored."""
