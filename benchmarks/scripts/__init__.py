"""What the measured processes run. Each takes a workload's name and the job's folder first."""
