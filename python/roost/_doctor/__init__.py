"""The checks of `roost doctor`. See docs/doctor.md."""
