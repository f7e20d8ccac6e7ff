"""Run results: test scores, statistics, printed tables and HTML reports."""
