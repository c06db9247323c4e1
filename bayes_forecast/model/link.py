"""The link from the Gaussian that the model describes to log loss, which holds the floor."""

from dataclasses import dataclass
from types import ModuleType

import numpy as np

from bayes_forecast.model.priors import Array

# Judgement: the width of the link's bend, as a share of the way from the floor to the lowest rung.
# At that rung the link is the identity to 14 digits, so the ladder's likelihood need not know it.
BEND = 0.03


@dataclass(frozen=True)
class Link:
    """log loss = log floor + w softplus((latent - log floor) / w), so no loss is under the floor.

    Only a floor that the user pinned is a bound. Without one, the latent value is the log loss.
    """

    floor: float = 0.0
    width: float = 0.0

    @classmethod
    def above(cls, floor: float, lowest_loss: float) -> "Link":
        """The link for a pinned floor, or the identity if that is 0."""
        if not floor:
            return cls()
        return cls(floor, BEND * float(np.log(lowest_loss / floor)))

    def log_loss[T: Array](self, latent: T, xp: ModuleType = np) -> T:
        """The log loss at these latent values, in NumPy or PyTensor."""
        if not self.floor:
            return latent
        log_floor = np.log(self.floor)
        return log_floor + self.width * xp.logaddexp(0.0, (latent - log_floor) / self.width)

    def latent(self, log_loss: np.ndarray | float) -> np.ndarray:
        """The inverse of `log_loss`: minus infinity for a loss that cannot be reached."""
        if not self.floor:
            return np.asarray(log_loss)
        return log_loss + self.width * self._log_slope(log_loss)

    def log_jacobian(self, log_loss: np.ndarray | float) -> np.ndarray | float:
        """The log of d latent / d log loss, for densities. It is 0 where the density is."""
        if not self.floor:
            return 0.0
        return np.nan_to_num(-self._log_slope(log_loss), posinf=0.0)

    def _log_slope(self, log_loss: np.ndarray | float) -> np.ndarray:
        height = np.maximum(log_loss - np.log(self.floor), 0) / self.width
        with np.errstate(divide="ignore"):
            return np.log(-np.expm1(-height))
