"""Statistics and the comparison report. This package only reads run folders."""
