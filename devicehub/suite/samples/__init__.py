"""What is tested: subjects, their samples, and the checks that vary a sample."""
