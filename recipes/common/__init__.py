"""What all recipes share: flags, errors, the output folder and plots."""
