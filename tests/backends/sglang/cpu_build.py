"""SGLang's wheels are for CUDA. With this change and `stand_ins/`, its engine runs on a CPU, on plain PyTorch."""


def finish(folder, variables):
    # torchvision's own operators need CUDA. Only its transforms are used, and this file would not import without them.
    (folder / "torchvision" / "_meta_registrations.py").write_text("")
