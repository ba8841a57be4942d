"""What a run is: its settings, its events and its folder. The launcher and trainers share it."""
