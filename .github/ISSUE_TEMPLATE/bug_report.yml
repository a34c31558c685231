name: Bug report
description: A wrong result, a crash, or an op that is slower than it should be
labels: [bug]
body:
  - type: textarea
    id: problem
    attributes:
      label: What happened
      description: Say what you expected, and paste any error or warning in full.
    validations:
      required: true
  - type: textarea
    id: program
    attributes:
      label: How to repeat it
      description: A short program. Random tensors in the real shapes and dtypes are usually enough.
      render: python
    validations:
      required: true
  - type: textarea
    id: check
    attributes:
      label: The file from `fusedops check`
      description: >-
        Run `fusedops check` on the machine where it happened, and attach the fusedops-check.md that
        it writes. The file holds your versions, your card, the paths of fusedops' cache, and each
        op's error and time.
    validations:
      required: true
