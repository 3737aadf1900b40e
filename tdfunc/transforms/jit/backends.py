from tdfunc.transforms.jit.replay import ReplayedProgram


def decompositions(tensors, compile):
    return {}


compiled = replayed = ReplayedProgram
