"""The fault simulator. docs/internals/simulator.md says what it models and checks."""
