"""Shows tables as a LeRobot dataset, and puts them under LeRobot's trainer."""
