"""Every private name of torch and optree that tdfunc uses, in a file for each subject. The tests check each."""

from tdfunc._torch.autograd import *  # noqa: F403
from tdfunc._torch.compiler import *  # noqa: F403
from tdfunc._torch.dispatch import *  # noqa: F403
from tdfunc._torch.fakes import *  # noqa: F403
from tdfunc._torch.functorch import *  # noqa: F403
from tdfunc._torch.kernels import *  # noqa: F403
from tdfunc._torch.modules import *  # noqa: F403
from tdfunc._torch.pytrees import *  # noqa: F403
from tdfunc._torch.tensors import *  # noqa: F403
