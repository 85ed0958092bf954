"""What scores one answer, as a reward or as a metric: functions, reward models, classifiers and judges."""
