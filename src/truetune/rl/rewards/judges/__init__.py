"""A language model as a judge: where it runs, how it is asked, and how its replies are read."""
