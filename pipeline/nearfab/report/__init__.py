"""What a run shows of itself: report.html, and report.json as an object."""
