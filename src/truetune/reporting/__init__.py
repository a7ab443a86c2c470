"""What a run tells people: the report, the model card and trackers."""
