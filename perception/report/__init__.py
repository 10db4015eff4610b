"""report.html: what a run's figures mean, and the page that shows them."""
