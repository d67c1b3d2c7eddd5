"""What recipes share: flags, errors, the output folder, scores, plots, and reading data."""
