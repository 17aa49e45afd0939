from .errors import InputError as InputError
from .errors import TrainingError as TrainingError

__version__: str
