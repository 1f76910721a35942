# For prune.py sparse --schedule-file: each value holds from its epoch on (Mostafa and Wang 2019).
lr_schedule:
  - 0: 0.1
  - 60: 0.02
  - 120: 0.004
  - 160: 0.0008
rewire_period_schedule:
  - 0: 100
  - 25: 200
  - 80: 400
  - 140: 800
DeepR_temperature_schedule:
  - 0: 1e-5
  - 25: 1e-8
  - 80: 1e-12
  - 140: 1e-15
