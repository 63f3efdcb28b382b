"""Network layers that several model families use."""
