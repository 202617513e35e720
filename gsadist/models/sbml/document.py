"""Opens an SBML file, flattens comp, and refuses by name what gsadist cannot simulate."""

from pathlib import Path
from typing import Any

import libsbml

from gsadist.errors import InputError, UnsupportedError

#: Packages that do not change what a model computes, or that are flattened away.
_HARMLESS = {"comp", "layout", "render", "groups", "l3v2extendedmath"}
#: XML needs no declaration of its encoding.
_NO_DECLARATION = (libsbml.MissingXMLDecl, libsbml.MissingXMLEncoding, libsbml.BadXMLDecl)


def open_document(path: Path) -> Any:
    document = libsbml.readSBMLFromFile(str(path.resolve()))
    _raise_first_error(document, path)
    if document.getModel() is None:
        raise InputError(f"{path} holds no SBML model.")
    _refuse_packages(document, path)
    if document.getPlugin("comp") is not None:
        options = libsbml.ConversionProperties()
        options.addOption("flatten comp", True)
        options.addOption("performValidation", False)
        options.addOption("basePath", str(path.resolve().parent))
        if document.convert(options) != libsbml.LIBSBML_OPERATION_SUCCESS:
            _raise_first_error(document, path)
            raise InputError(f"{path}: its comp submodels cannot be flattened.")
    _refuse_features(document.getModel(), path)
    return document


def _raise_first_error(document: Any, path: Path) -> None:
    for error in map(document.getError, range(document.getNumErrors())):
        if (error.isError() or error.isFatal()) and error.getErrorId() not in _NO_DECLARATION:
            message = " ".join(error.getMessage().split())[-300:]
            raise InputError(f"{path}, line {error.getLine()}: this is not valid SBML. {message}")


def _refuse_packages(document: Any, path: Path) -> None:
    for plugin in map(document.getPlugin, range(document.getNumPlugins())):
        name = plugin.getPackageName()
        # Flux bounds only matter in a model without rate laws; many others carry fbc's notes.
        has_laws = all(reaction.isSetKineticLaw() for reaction in document.getModel().reactions)
        if name not in _HARMLESS and not (name == "fbc" and has_laws):
            raise UnsupportedError(f"{path}: gsadist does not support the SBML package {name}.")


def _refuse_features(model: Any, path: Path) -> None:
    events = list(model.events)
    features = {
        "algebraic rules": any(rule.isAlgebraic() and rule.isSetMath() for rule in model.rules),
        "fast reactions": any(reaction.getFast() for reaction in model.reactions),
        "reactions without a rate law": not all(r.isSetKineticLaw() for r in model.reactions),
        "event delays": any(
            e.isSetDelay() and e.getDelay().isSetMath() and e.getDelay().getMath().getValue() != 0
            for e in events
        ),
        "event priorities": len(events) > 1 and any(event.isSetPriority() for event in events),
    }
    for feature, present in features.items():
        if present:
            raise UnsupportedError(f"{path}: gsadist does not support {feature}.")
