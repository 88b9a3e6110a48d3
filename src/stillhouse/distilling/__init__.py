"""The parts of `distill`: its job, rows, ledger, plan and verdict. The stages that run commands are in `commands`."""
