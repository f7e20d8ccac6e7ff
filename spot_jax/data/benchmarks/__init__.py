"""The public benchmarks' file formats and downloads, and the demo's generated data."""
