import seawall

twice = seawall.Retry("twice", max_attempts=2, wait_duration=0)
