from .conformal.bands import Band as Band
from .conservation import Bounds as Bounds
from .conservation import Gaussian as Gaussian
from .conservation import Integral as Integral
from .conservation import Invariant as Invariant
from .conservation import Linear as Linear
from .conservation import Mixture as Mixture
from .conservation import Monotone as Monotone
from .conservation import Posterior as Posterior
from .conservation import budget as budget
from .conservation import smooth as smooth
from .conservation.error_model import ErrorModel as ErrorModel
from .conservation.layer import Conserving as Conserving
from .errors import InputError as InputError
from .errors import TrainingError as TrainingError
from .workflows.conserve import conserve as conserve
from .workflows.conserve_file import conserve_file as conserve_file
from .workflows.field import load_field as load_field
from .workflows.field import predict_field as predict_field
from .workflows.field import train_field as train_field

__version__: str
