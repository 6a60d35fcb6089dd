name: Hardware report
description: Tell us what happened on your GPU. A report that all is well helps too.
title: "Hardware report: "
body:
  - type: input
    id: hardware
    attributes:
      label: GPU, driver version and system
      description: Say whether this is Windows or WSL.
    validations:
      required: true
  - type: textarea
    id: self-check
    attributes:
      label: Self-check
      description: All that `python -m torch_dml_ops` prints, with any warnings.
      render: text
    validations:
      required: true
  - type: textarea
    id: comparison
    attributes:
      label: Your model against the CPU
      description: |
        Name the model, and paste what this prints. A small batch is enough.

        ```python
        with torch_dml_ops.patch():
            print(torch_dml_ops.compare(model, (images,)))  # add backward=True if you train
        ```
      render: text
  - type: textarea
    id: notes
    attributes:
      label: Anything else
      description: After a wrong result or a crash, say whether it also happens with `TORCH_DML_OPS_FORCE_CPU=1`.
