"""The mathematics: update rules, schedules and losses."""
