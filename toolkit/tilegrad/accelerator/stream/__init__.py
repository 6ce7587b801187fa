"""Stream's and ZigZag's formats for accelerators."""
