"""The fault simulator. docs/simulator.md says what it models and checks."""
