"""What a metric's name says of its direction, when ``better`` is left out.

A bad outcome that is taken for a good one would have the worse model promoted.
"""

import re

from inferroute._runtime._process import log
from inferroute.errors import ConfigError

_BAD = """
    err error loss logloss mae mape smape mse rmse rmsle msle crps brier ece wer cer fpr fnr fdr fp
    fn perplexity residual deviation distance drift cost price spend token latency delay wait
    timeout stall retry retries complaint failure fail failed fault false wrong incorrect invalid
    mistake miss missed mismatch misclassified misclassification bad defect bug crash hallucination
    hallucinated toxic toxicity unsafe harm harmful bias violation leak refusal refused rejection
    rejected escalation escalated dislike downvote down unhelpful chargeback refund churn bounce
    abandonment abandoned cancellation unsubscribe regret penalty
"""
_GOOD = """
    accuracy accurate acc precision recall sensitivity specificity f1 auc ndcg mrr iou bleu rouge
    similarity score quality correct correctness right good valid match hit pass passed success
    successful win solved resolved accepted acceptance helpful helpfulness relevant relevance
    faithfulness grounded satisfaction rating reward like upvote up click ctr conversion purchase
    revenue profit retention engagement
"""
_NEUTRAL = "at average avg exact is k macro mean micro rate roc thumb top"


def check_higher_is_meant(name: str) -> None:
    """Refuse a name that reads as a cost, and warn of one that may be anything but a gain."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if _any_of(_BAD).search(spaced):
        raise ConfigError(
            f"metric {name!r} reads as a cost, but by default higher is better; give "
            "better='lower', or better='higher' if you mean that"
        )
    rest, gains = _any_of(_GOOD).subn("", spaced)
    # Any other word may turn a gain round, as in risk_score or not_helpful.
    if not gains or any(map(str.isalpha, _any_of(_NEUTRAL).sub("", rest))):
        log.warning(
            "metric %r counts higher values as better; give better='lower' if they are worse, or "
            "better='higher' to confirm",
            name,
        )


def _any_of(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({'|'.join(words.split())})(e?s)?(?![a-z])")
