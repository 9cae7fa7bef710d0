"""What only several ranks together can show: shared scales, reduced results and replicas."""
