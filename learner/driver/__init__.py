"""The state machine and what it steers. Imports anything but `cli` and `algorithm`."""
