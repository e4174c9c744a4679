"""The one place that gives the release's number."""

VERSION = "0.1.0"
