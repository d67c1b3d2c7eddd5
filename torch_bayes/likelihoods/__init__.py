"""Likelihoods: what a network's outputs mean. The contract is in ``base``, and each has a file."""

from .base import Likelihood as Likelihood
from .bernoulli import Bernoulli as Bernoulli
from .categorical import Categorical as Categorical
from .from_distribution import FromDistribution as FromDistribution
from .gaussian import Gaussian as Gaussian
from .heads import Heads as Heads
from .heteroscedastic import HeteroscedasticGaussian as HeteroscedasticGaussian
from .known_noise import KnownNoise as KnownNoise
from .negative_binomial import NegativeBinomial as NegativeBinomial
from .next_token import NextToken as NextToken
from .poisson import Poisson as Poisson
from .student_t import StudentT as StudentT
