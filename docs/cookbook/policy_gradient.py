"""Policy gradients with grouped rollouts, padding and a banned action."""

import torch

import safeops as so

PROMPTS, ROLLOUTS, STEPS, ACTIONS = 16, 8, 4, 5


def torch_terms(rewards, logits, reference, real):
    advantages = (rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)
    log_p, log_q = logits.log_softmax(-1), reference.log_softmax(-1)
    entropy = -(log_p.exp() * log_p).sum(-1)
    kl = (log_p.exp() * (log_p - log_q)).sum(-1)
    return advantages, ((kl - entropy) * real).sum(-1) / real.sum(-1)


def safe_terms(rewards, logits, reference, real):
    advantages = so.masked_standardize(rewards, None, dim=1, correction=1)
    entropy = so.softmax_entropy(logits)
    kl = so.softmax_kl(reference, logits)  # KL(policy || reference): the target comes second
    return advantages, so.masked_mean(kl - entropy, real, dim=-1)


def set_up():
    """A table of logits, and the right action for each prompt and step. Action 0 is banned."""
    policy = torch.zeros(PROMPTS, 1, STEPS, ACTIONS, requires_grad=True)
    return policy, torch.randint(1, ACTIONS, (PROMPTS, 1, STEPS))


def roll_out(policy, answers):
    """Episodes of 0 to 4 real steps. Each earns the share of its steps that were right."""
    actions = torch.distributions.Categorical(logits=ban(policy)).sample()
    real = torch.arange(STEPS) < torch.randint(STEPS + 1, (PROMPTS, ROLLOUTS, 1))
    return actions, real, so.masked_mean((actions == answers).float(), real, dim=-1)


def ban(policy):
    return policy.masked_fill(torch.arange(ACTIONS) == 0, -torch.inf).expand(-1, ROLLOUTS, -1, -1)


def loss(terms, policy, actions, real, rewards):
    logits = ban(policy)
    advantages, penalty = terms(rewards, logits, ban(torch.zeros_like(policy)), real)
    chosen = logits.log_softmax(-1).gather(-1, actions[..., None])[..., 0]
    return (-advantages * (chosen * real).sum(-1) + 0.01 * penalty).mean()


def train(terms, seed):
    """The probability of the right action, which starts at 0.25."""
    torch.manual_seed(seed)
    policy, answers = set_up()
    optimizer = torch.optim.Adam([policy], 0.1)
    for _ in range(100):
        optimizer.zero_grad()
        loss(terms, policy, *roll_out(policy, answers)).backward()
        optimizer.step()
        if policy.isnan().any():
            return torch.nan
    return ban(policy).softmax(-1).gather(-1, answers[..., None]).mean().item()


def compare(seed=0):
    return {"torch": train(torch_terms, seed), "safeops": train(safe_terms, seed)}


if __name__ == "__main__":
    for name, result in compare().items():
        print(f"{name:34}{result:.3g}")
