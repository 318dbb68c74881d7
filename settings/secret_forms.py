"""What counts as a secret in one value of a config: by the name of its key, or by its shape.

A name such as `api_key` settles it. Under a name that may mean something else, such as `score_key` or `target_token`,
the value must look like a credential too.
"""

import re
from collections.abc import Sequence

SECRET_WORDS = re.compile(
    r"\w*(password|passwd|passphrase|secret|credential|apikey|cookie|webhook)s?|pwd|auth|authorization|bearer|jwt|"
    r"(access|auth|api|hf)token"
)
DOUBTFUL_WORDS = ("key", "keys", "token", "pass", "pat", "sig", "signature")
# Before a doubtful word, one of these removes the doubt.
OWNERS = re.compile(
    r"\w*api|access|private|account|client|app|license|subscription|signing|master|session|refresh|service|db|bot|"
    r"openai|anthropic|openrouter|gemini|google|azure|aws|hf|hub|huggingface|github|gitlab|slack|wandb"
)
# A key that ends in one of these says something about a secret, as `api_key_env` and `auth_type` do.
ABOUT_A_SECRET = re.compile(r"env|var|file|path|dir|name|type|kind|mode|url|column|field|ids?|length|limit|prompt")
PLAIN_HEADERS = re.compile(r"(?i)content-\w+|accept(-\w+)?|user-agent|(http-)?referer|x-title|[\w-]*version")
NAMES_A_HASH = re.compile(r"revision|commit|sha|hash|checksum|digest|id|seed|path|file|dir|name|model|phase")
NO_SECRETS = ("", "empty", "none", "null", "unused", "dummy", "true", "false", "basic", "bearer")

# In each of these, the first group is the secret.
SHAPES = [
    re.compile(pattern)
    for pattern in (
        r"://[^\s/:@]*:(?!\d+/)([^\s]+?)@[\w.\[\]:-]+(?![^\s/?#'\"]*@)",  # a URL's password
        r"://([^\s/:@]{12,})@",  # a token in place of the user's name
        r"^(?!mailto)[\w.-]+:([^\s/]+)@[\w.-]+(?::\d+)?$",  # a proxy without a scheme
        r"(?:^|\s)(?:-u|--user) +['\"]?[\w.@-]+:([^\s'\"]+)",
        r"\bBearer +((?![a-z]+\b(?!-))[\w+/=.~-]{6,})",
        r"(?<![\w/.-])((?:sk|rk|xai|tvly|pplx|glpat|xox\w)-(?=[\w-]*[A-Z\d])[\w-]{4,})",
        r"(?<![\w/.-])((?:hf|gh[pousr]|github_pat|gsk|r8|sk_live|sk_test)_(?=\w*[A-Z\d])\w{8,})",
        r"\b(AKIA[A-Z\d]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]+\.[\w-]*)",
        r"(?:hooks\.slack\.com/services|/api/webhooks)/([\w/-]+)",
        r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY-----.*)",
    )
]
# These count only where the first group looks like a credential.
DOUBTFUL_SHAPES = [re.compile(pattern) for pattern in (r"\b(?:Basic|Token) +(\S+)", r"[?&]code=([^\s&]+)")]
# A name and a value within a text: a connection string or a URL's query, JSON, a command's flag, an HTTP header.
NAMED_VALUES = [
    re.compile(pattern)
    for pattern in (
        r"(?<![\w-])([\w-]+)=['\"]([^'\"]{4,})",
        r"(?<![\w-])([\w-]+)=([^\s&;,'\"]{4,})",
        r"['\"]([\w-]+)['\"] *: *['\"]([^'\"]{4,})",
        r"(?<![\w-])--([\w-]+) +['\"]?([^\s'\"]+)",
        r"(?i)(?<![\w-])(\w+[_-][\w-]+|authorization|cookie): +((?:Bearer |Basic |Token )?[^\s'\"]{4,})",
    )
]
RANDOM_LOOKING = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z\d]{24,}={0,2}")


def secrets_in(keys: Sequence[str], value: str | int) -> list[str]:
    """The secrets in a value, longest first. `keys` are its key, and those of the sections around it."""
    text = str(value)
    found = [text] if _is_named_a_secret(keys, value) else []
    if RANDOM_LOOKING.fullmatch(text) and keys and not NAMES_A_HASH.fullmatch(_words(keys[-1])[-1]):
        found.append(text)
    found += (match[1] for shape in SHAPES for match in shape.finditer(text))
    found += (
        match[1] for shape in DOUBTFUL_SHAPES for match in shape.finditer(text) if _is_like_a_credential(match[1])
    )
    for pattern in NAMED_VALUES:
        found += (match[2] for match in pattern.finditer(text) if _names_a_secret(match[1], match[2]))
    secrets = {secret for secret in found if secret.lower() not in NO_SECRETS and "${env" not in secret}
    return sorted(secrets, key=lambda secret: (-len(secret), secret))


def _is_named_a_secret(keys: Sequence[str], value: str | int) -> bool:
    if not keys:
        return False
    if isinstance(value, int):  # YAML reads a password of digits as a number. A game's `secret` is a number too.
        return value >= 100_000 and "secret" not in keys[-1] and _names_a_secret(keys[-1], "digits")
    if any(_words(key)[-1] == "headers" for key in keys[:-1]):
        return not PLAIN_HEADERS.fullmatch(keys[-1])
    if ABOUT_A_SECRET.fullmatch(_words(keys[-1])[-1]):
        return False
    return any(_names_a_secret(key, value) for key in keys)


def _names_a_secret(name: str, value: str) -> bool:
    words = _words(name)
    if ABOUT_A_SECRET.fullmatch(words[-1]):
        return False
    for before, word in zip(["", *words], words, strict=False):
        if SECRET_WORDS.fullmatch(word) and (word == words[-1] or word != "secret"):  # and not `secret_word`
            return True
        if word in DOUBTFUL_WORDS and (OWNERS.fullmatch(before) or before == "secret" or _is_like_a_credential(value)):
            return True
    return words == ["token"] and bool(re.fullmatch(r"\w\S{3,}", value))  # and not `<|im_end|>`


def _is_like_a_credential(value: str) -> bool:
    """As `Zm9v4Qx` and `ABC-DEF-123` are, and `f1_score`, `pass@1` and `reward_model.ground_truth` are not."""
    if len(value) < 7 or not re.fullmatch(r"[\w+/=.~%-]+", value):
        return False
    is_mixed = re.search(
        r"\d[A-Za-z]+\d|[A-Za-z]\d+[A-Za-z]|\d{3}|[A-Z]{2}[a-z]|[a-z][A-Z]{2}|[A-Z]{2}-|-[A-Z]{2}", value
    )
    return bool(is_mixed or re.search(r"(?i)secret|[A-Z\d]{20}", value))


def _words(name: str) -> list[str]:
    """Of `api_key_2`, `X-API-Key` or `apiKey`, in lower case and without numbers."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)] or [""]
