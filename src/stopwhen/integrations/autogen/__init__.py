"""The driver behind `supervise(team)`."""
