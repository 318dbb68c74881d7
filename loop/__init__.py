"""The parts that train.py calls, which join tasks, models and losses."""
