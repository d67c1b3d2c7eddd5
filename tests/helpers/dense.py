"""The Laplace approximation by dense float64 autograd: the oracle, sharing no code with it."""

import copy
import math

import torch
from torch import nn

import torch_bayes as tb

STRUCTURES = ["full", "gram", "kron", "diag"]
LIKELIHOODS = {
    "categorical": tb.Categorical(),
    "bernoulli": tb.Bernoulli(),
    "gaussian": tb.Gaussian(0.7),
    "gaussian per output": tb.Gaussian([0.5, 1.0, 2.0, 0.8]),
    "heteroscedastic": tb.HeteroscedasticGaussian(),
}


def targets_for(likelihood, output):
    if isinstance(likelihood, tb.Categorical):
        return torch.randint(output.shape[-1], output.shape[:-1])
    if isinstance(likelihood, tb.Bernoulli):
        return torch.randint(2, output.shape).to(output.dtype)
    halves = 2 if isinstance(likelihood, tb.HeteroscedasticGaussian) else 1
    return torch.randn(*output.shape[:-1], output.shape[-1] // halves, dtype=output.dtype)


def call(model, x):
    output = model(**x) if isinstance(x, dict) else model(x.clone())
    return getattr(output, "logits", output)


class Dense:
    """Weights are flattened in the order of ``names``."""

    def __init__(self, model, likelihood, x, y, names=None):
        self.model, self.likelihood = copy.deepcopy(model).double().eval(), likelihood
        trainable = [name for name, p in self.model.named_parameters() if p.requires_grad]
        self.params = {name: self.model.get_parameter(name) for name in names or trainable}
        self.weights = torch.cat([p.detach().flatten() for p in self.params.values()])
        self.x, (self.output, jacobian) = x, self.jacobian(x)
        self.log_likelihood = float(self._log_likelihood(self.output, y))
        self.hessian = self._output_hessian(y)
        self.curvature = jacobian.T @ self.hessian @ jacobian

    def jacobian(self, x):
        output = call(self.model, x.double() if torch.is_tensor(x) and x.is_floating_point() else x)
        rows = [
            torch.autograd.grad(each, [*self.params.values()], None, True, materialize_grads=True)
            for each in output.flatten()
        ]
        flat = [torch.cat([grad.to_dense().flatten() for grad in row]) for row in rows]
        return output.detach(), torch.stack(flat)

    def indices(self, name):
        sizes = {key: param.numel() for key, param in self.params.items()}
        start = sum(list(sizes.values())[: list(sizes).index(name)])
        return torch.arange(start, start + sizes[name]).view(self.params[name].shape)

    def structured(self, structure, factored=None):
        """``factored`` names the layers with Kronecker factors: by default, all that could be."""
        if structure in ("full", "gram"):
            return self.curvature
        result = self.curvature.diagonal().diag()
        for name, layer in self.model.named_modules() if structure == "kron" else ():
            able = isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)
            able = able and getattr(layer, "groups", 1) == 1
            own = [f"{name}.{key}".lstrip(".") for key in ("weight", "bias")]
            own = [key for key in own if key in self.params]
            if own and (able if factored is None else name in factored):
                index = torch.cat([self.indices(k).view(len(layer.weight), -1) for k in own], 1)
                result[index.view(-1, 1), index.flatten()] = self._kronecker(layer, own)
        return result

    def alphas(self, prior):
        values = prior if isinstance(prior, dict) else dict.fromkeys(self.params, prior)
        return torch.cat(
            [
                torch.as_tensor(values[name], dtype=torch.float64).expand(param.shape).flatten()
                for name, param in self.params.items()
            ]
        )

    def log_evidence(self, curvature, prior):
        alphas = self.alphas(prior)
        occam = alphas.log().sum() - (curvature + alphas.diag()).logdet() - alphas @ self.weights**2
        return self.log_likelihood + float(occam) / 2

    def gammas(self, curvature, prior):
        diagonal = torch.linalg.solve(curvature + self.alphas(prior).diag(), curvature).diagonal()
        return {name: diagonal[self.indices(name)] for name in self.params}

    def output_covariance(self, curvature, prior, x):
        output, jacobian = self.jacobian(x)
        precision = curvature + self.alphas(prior).diag()
        return output, jacobian @ torch.linalg.solve(precision, jacobian.T)

    def _log_likelihood(self, output, y):
        distributions, counted = torch.distributions, y != -100
        if isinstance(self.likelihood, tb.Categorical):
            return distributions.Categorical(logits=output[counted]).log_prob(y[counted]).sum()
        y, counted = y.double(), counted.view(*output.shape[:-1], -1)
        if isinstance(self.likelihood, tb.Bernoulli):
            logits, labels = output[counted], y.view_as(output)[counted]
            return distributions.Bernoulli(logits=logits).log_prob(labels).sum()
        if isinstance(self.likelihood, tb.Gaussian):
            mean, std = output, self.likelihood.std
        else:
            mean, std = output.chunk(2, -1)[0], (output.chunk(2, -1)[1] / 2).exp()
        return distributions.Normal(mean, std).log_prob(y.view_as(mean)).sum()

    def _output_hessian(self, y):
        def of(targets):
            def loss(flat):
                return -self._log_likelihood(flat.view_as(self.output), targets)

            return torch.autograd.functional.hessian(loss, self.output.flatten())

        if not isinstance(self.likelihood, tb.HeteroscedasticGaussian):
            return of(y)
        # The Hessian is quadratic in y, so its expectation is its mean over y = mean ± std.
        mean, log_variance = self.output.chunk(2, -1)
        return (of(mean + (log_variance / 2).exp()) + of(mean - (log_variance / 2).exp())) / 2

    def _kronecker(self, layer, own):
        seen = {}

        def record(_, inputs, output):
            seen.update(x=inputs[0].detach().clone(), output=output)
            return output.clone()

        with layer.register_forward_hook(record, prepend=True):
            x = self.x
            output = call(
                self.model, x.double() if torch.is_tensor(x) and x.is_floating_point() else x
            )
        unit_axis, units = -1 if isinstance(layer, nn.Linear) else 1, len(layer.weight)
        grads = [
            torch.autograd.grad(each, seen["output"], None, True)[0] for each in output.flatten()
        ]
        grads = torch.stack([grad.movedim(unit_axis, -1).reshape(-1, units) for grad in grads])
        shares = torch.einsum("cru,cd,drv->ruv", grads, self.hessian, grads)

        # The layer is linear in its weights, so unit weights read out what each one multiplies.
        def first_unit(weight, bias):
            values = {"weight": weight.expand_as(layer.weight)}
            values |= {} if layer.bias is None else {"bias": bias.expand(units)}
            plain = copy.deepcopy(layer)
            for name, value in values.items():
                plain.get_parameter(name).detach().copy_(value)
            return plain.forward(seen["x"]).select(unit_axis, 0).flatten().detach()

        zero, shape = torch.zeros(()).double(), layer.weight.shape[1:]
        units_of_weight = torch.eye(math.prod(shape)).double().view(-1, *shape)
        columns = [first_unit(w, zero) for w in units_of_weight if own[0].endswith("weight")]
        columns += [first_unit(zero, zero + 1)] if own[-1].endswith("bias") else []
        inputs = torch.stack(columns, 1)
        if isinstance(layer, nn.Linear) and len(inputs) > len(output):
            inputs = inputs[shares.flatten(1).any(1)]
        return torch.kron(shares.sum(0).contiguous(), inputs.T @ inputs / max(len(inputs), 1))


def assert_matches_dense(laplace, dense, x, factored=None, tolerance=1e-8):
    """Evidence, γ by parameter, and the prediction at ``x``."""

    def close(actual, expected):
        actual, expected = (
            torch.as_tensor(v, dtype=torch.float64).cpu() for v in (actual, expected)
        )
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)

    curvature, prior = dense.structured(laplace.structure, factored), laplace.prior_precision
    assert sorted(laplace.parameter_names) == sorted(dense.params)
    close(laplace.log_evidence(), dense.log_evidence(curvature, prior))
    shares = laplace.effective_parameters("tensor")
    for name, gammas in dense.gammas(curvature, prior).items():
        close(shares[name], gammas.sum())

    output, covariance = dense.output_covariance(curvature, prior, x)
    variances, prediction = covariance.diagonal().view_as(output), laplace.predict(x)
    if isinstance(laplace.likelihood, tb.Categorical | tb.Bernoulli):
        moderated = output / (1 + math.pi * variances / 8).sqrt()
        close(prediction.log_probs, laplace.likelihood.predictive(moderated).log_probs)
        return
    if isinstance(laplace.likelihood, tb.Gaussian):
        mean, noise = output, dense.likelihood.std.square().expand_as(output)
    else:
        (mean, log_variance), (variances, of_log) = output.chunk(2, -1), variances.chunk(2, -1)
        noise = torch.distributions.LogNormal(log_variance, of_log.sqrt() + 1e-30).mean
        index = torch.arange(output.numel()).view_as(output).chunk(2, -1)[0].flatten()
        covariance = covariance[index][:, index]
    y, size = mean + torch.randn_like(mean), mean[0].numel()
    own = [slice(start, start + size) for start in range(0, mean.numel(), size)]
    blocks = torch.stack([covariance[rows, rows] for rows in own]) + noise.flatten(1).diag_embed()
    normal = torch.distributions.MultivariateNormal(mean.flatten(1), blocks, validate_args=False)
    joint = laplace.predict(x, joint=True)
    close(joint.covariance, covariance)
    for each in (prediction, joint):
        close(each.mean, mean)
        close(each.epistemic_variance, variances)
        close(each.variance, variances + noise)
        close(each.log_prob(y), normal.log_prob(y.flatten(1)))
