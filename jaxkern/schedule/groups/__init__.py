"""Schedules an item that runs alone, on a group of lanes or on the whole machine."""
