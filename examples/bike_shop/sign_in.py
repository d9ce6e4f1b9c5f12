"""Who is calling, by the bearer token that an OpenID Connect provider gave them."""

from typing import Annotated

import jwt
from fastapi import Header, HTTPException

from plait.runners import Caller
from plait.server import OPERATOR


class SignIn:
    """`anybody` and `staff` are for `create_app(identify=)`. Each returns a `Caller` or `OPERATOR`."""

    def __init__(self, keys_url: str, issuer: str, audience: str) -> None:
        self._keys, self._issuer, self._audience = jwt.PyJWKClient(keys_url), issuer, audience

    def anybody(self, authorization: Annotated[str, Header()] = "") -> object:
        token = authorization.removeprefix("Bearer ")
        try:
            claims = jwt.decode(
                token,
                self._keys.get_signing_key_from_jwt(token),
                algorithms=["RS256", "ES256"],
                issuer=self._issuer,
                audience=self._audience,
                options={"require": ["exp", "sub"]},
            )
        except jwt.PyJWKClientConnectionError:
            raise HTTPException(503, "The sign-in provider can't be reached.") from None
        except jwt.PyJWTError:
            # This header also makes the inspector ask for a token.
            raise HTTPException(401, "Sign in first.", {"WWW-Authenticate": "Bearer"}) from None
        caller = Caller(claims["sub"], claims.get("roles", []))
        return OPERATOR if "operator" in caller.roles else caller

    def staff(self, authorization: Annotated[str, Header()] = "") -> object:
        """Keeps customers out of their refunds' sessions, which they could otherwise cancel or delete."""
        caller = self.anybody(authorization)
        if isinstance(caller, Caller) and "finance" not in caller.roles:
            raise HTTPException(403, "Only the finance team may see refunds.")
        return caller
