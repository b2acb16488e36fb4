"""The values of `format` that are enforced, each as a pattern. Any other is an annotation."""

_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"  # there was no year 0
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
DATE = f"({_YEAR}-{_DAY}|([0-9][0-9]{_FOURTH}|{_FOURTH}00)-02-29)"
MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
SECOND = r":[0-5][0-9](\.[0-9]+)?"
ZONE = f"([Zz]|[+-]{MINUTE})"

_CLOCK_TIME = "T([0-9]+H([0-9]+M)?([0-9]+S)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_CALENDAR_TIME = "([0-9]+Y([0-9]+M)?([0-9]+D)?|[0-9]+M([0-9]+D)?|[0-9]+D)"

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
SCHEME = "[A-Za-z][A-Za-z0-9+.-]*:"
_IN_A_URI = "([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*"
HEX = "[0-9A-Fa-f]"


def _ipv6() -> str:
    """Of the eight groups, :: stands for one or more, and an IPv4 address for the last two."""
    group = f"{HEX}{{1,4}}"
    forms = [f"({group}:){{6}}({group}:{group}|{_IPV4})"]
    for before in range(8):
        head = f"({group}:){{{before}}}:" if before else "::"
        tails = [f"({group}:){{0,{6 - before}}}{group}"] * (before < 7)
        tails += [f"({group}:){{0,{5 - before}}}{_IPV4}"] * (before < 6)
        forms.append(f"{head}({'|'.join([*tails, ''])})")
    return "|".join(forms)


_FORMATS = {
    "date": DATE,
    "time": f"{MINUTE}{SECOND}{ZONE}",
    "date-time": f"{DATE}[Tt]{MINUTE}{SECOND}{ZONE}",
    "local time": f"{MINUTE}({SECOND})?{ZONE}?",
    "local date-time": f"{DATE}[Tt ]{MINUTE}({SECOND})?{ZONE}?",
    "duration": f"P({_CALENDAR_TIME}({_CLOCK_TIME})?|{_CLOCK_TIME}|[0-9]+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@({_HOST}|\[{_IPV4}\])",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uri": rf"{SCHEME}(//\[[0-9A-Fa-f:.]+\])?{_IN_A_URI}(#{_IN_A_URI})?",
    "uuid": f"{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}",
}
FORMATS = {name: rf"^({pattern})\Z" for name, pattern in _FORMATS.items()}


def beside_pattern(name: str, pattern: str) -> str:
    """Return the format to enforce on a string that has both this format and this pattern.

    zod names "time" or "date-time" beside a pattern that bars the zone or the seconds, which those
    formats need. So a pattern of the whole string decides about these two parts.
    """
    is_whole = pattern.startswith("^") and pattern.endswith("$")
    return f"local {name}" if is_whole and name in ("time", "date-time") else name
