"""GRPO on a tiny language model, with padding, equal rewards and a distant reference."""

import copy

import torch
from torch import nn

import safeops as so

PROMPTS, GROUP, LENGTH, VOCABULARY = 8, 8, 5, 8


def torch_loss(logits, reference_logits, tokens, real, rewards):
    log_p = logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    log_q = reference_logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    kl = (log_q - log_p).exp() - (log_q - log_p) - 1
    return ((0.01 * kl - advantages[..., None] * log_p) * real).sum() / real.sum()


def safe_loss(logits, reference_logits, tokens, real, rewards):
    log_p = so.token_log_probs(logits, tokens, mask=real)
    log_q = so.token_log_probs(reference_logits, tokens, mask=real)
    advantages = so.masked_standardize(rewards, None, dim=1, correction=1, min_std=0.01)
    kl = so.safe_expm1(log_q - log_p, max_slope=10) - (log_q - log_p)
    return so.masked_mean(0.01 * kl - advantages[..., None] * log_p, real)


def set_up():
    """A model of the next token, and its reference. The policy has come to rule out token 0."""
    policy = nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY))
    reference = copy.deepcopy(policy).requires_grad_(False)
    with torch.no_grad():
        policy[1].bias[0] = -100
    return policy, reference


@torch.no_grad()
def roll_out(policy):
    """Replies that should count on from the prompt, from 1 to 7 and round again."""
    tokens = torch.randint(1, VOCABULARY, (PROMPTS, 1, 1)).expand(-1, GROUP, 1)
    for _ in range(LENGTH):
        chosen = torch.distributions.Categorical(logits=policy(tokens[..., -1:])).sample()
        tokens = torch.cat([tokens, chosen], -1)
    # One reply is from an older policy, as in asynchronous training.
    tokens[0, 0, 1] = 0
    real = torch.arange(LENGTH) < torch.randint(1, LENGTH + 1, (PROMPTS, GROUP, 1))
    right = tokens[..., 1:] == tokens[..., :-1] % (VOCABULARY - 1) + 1
    rewards = so.masked_mean(right.float(), real, dim=-1)
    rewards[-1] = 0.1  # a prompt whose replies all failed to parse
    return tokens, real, rewards


def step(loss, policy, reference, tokens, real, rewards):
    logits, reference_logits = policy(tokens)[..., :-1, :], reference(tokens)[..., :-1, :]
    return loss(logits, reference_logits, tokens[..., 1:], real, rewards)


def train(loss, seed):
    """The probability of the right next token, which starts at about 1/7."""
    torch.manual_seed(seed)
    policy, reference = set_up()
    optimizer = torch.optim.Adam(policy.parameters(), 0.03)
    for _ in range(50):
        optimizer.zero_grad()
        step(loss, policy, reference, *roll_out(policy)).backward()
        so.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        if policy[1].bias.isnan().any():
            return torch.nan
    tokens = torch.arange(1, VOCABULARY)
    return so.token_log_probs(policy(tokens), tokens.roll(-1)).exp().mean().item()


def compare(seed=0):
    return {"torch": train(torch_loss, seed), "safeops": train(safe_loss, seed)}


if __name__ == "__main__":
    for name, result in compare().items():
        print(f"{name:34}{result:.3g}")
